"""Every loop that is not ours: `Guard`, `protect` and the trainers. The healer serves them."""
