"""The schedulers, which decide whom to ask for drafts and which drafts get a row."""
