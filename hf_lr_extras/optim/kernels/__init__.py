"""The update that RAdam and AdamW share: one readable version, and a thin kernel for each device."""
