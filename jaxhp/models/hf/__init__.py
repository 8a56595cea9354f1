"""The GPT in Hugging Face's forms."""
