"""Validation: decoding, scoring and its report."""
