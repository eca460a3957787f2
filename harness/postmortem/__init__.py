"""What a failed run leaves: a report to read, and a bundle to replay."""
