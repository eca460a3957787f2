"""Console, TensorBoard, logs and summary. Reporting only observes."""
