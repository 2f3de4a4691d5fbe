"""Running trained models on scans."""
