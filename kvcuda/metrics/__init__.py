"""What each transfer took, and its export to CSV files and Prometheus."""
