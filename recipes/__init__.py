"""What is trained. Import these as `harness.recipes`."""
