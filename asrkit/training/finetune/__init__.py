"""What only fine-tuning needs."""
