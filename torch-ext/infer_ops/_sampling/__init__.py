"""Filtering logits, drawing tokens and verifying drafts."""
