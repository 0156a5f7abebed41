"""`--gpus` and `--gpu-ids`: choosing idle devices, and sharing them out with no daemon."""
