"""What we know about transformers models: how they attend, what they need, and how to run them on our engine."""
