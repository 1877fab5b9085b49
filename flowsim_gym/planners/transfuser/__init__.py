"""TransFuser and Latent TransFuser, cut at their 512×8×8 latent."""
