"""What the loop is fed: examples, their sampling and their augmentation."""
