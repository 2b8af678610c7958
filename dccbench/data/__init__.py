"""Sources of images, their order and their augmentation."""
