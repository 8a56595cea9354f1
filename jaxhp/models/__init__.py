"""The built-in GPT, made of public layers."""
