"""Feature extraction with backbones, and the pretrained weights of those backbones."""
