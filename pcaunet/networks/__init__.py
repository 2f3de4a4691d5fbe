"""The U-Net family, built from a plan."""
