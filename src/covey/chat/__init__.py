"""The internal request and reply types, chat templates and tokenizers."""
