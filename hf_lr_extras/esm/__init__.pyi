from .data.sources import read_fasta as read_fasta
from .data.sources import read_sequences as read_sequences
