"""From the files of users to the proteins of each step. Nothing here imports torch or transformers."""
