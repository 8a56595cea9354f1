"""The dtype policy, the loss scale and the finite check. Nothing here knows of GPT."""
