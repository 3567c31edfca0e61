"""The adapter files of Hugging Face's PEFT."""
