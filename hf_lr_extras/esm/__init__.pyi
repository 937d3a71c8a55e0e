from .data.sources import read_fasta as read_fasta
from .data.sources import read_sequences as read_sequences
from .embedding import embed as embed
from .scoring import score as score
