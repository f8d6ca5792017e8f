"""What every op family uses: argument checks, op registration, and starting kernels."""
