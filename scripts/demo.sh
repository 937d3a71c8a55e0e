#!/bin/bash
# Set up, then pretrain the tiny model on the bundled proteins. Arguments go to `hf-lr-extras pretrain`.
set -eu
. "$(dirname "$0")/setup.sh"
exec hf-lr-extras pretrain --train_file data/uniprot_4000.fasta.gz --model_size tiny --output_dir runs/tiny "$@"
