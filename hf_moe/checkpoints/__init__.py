"""Opening saved models, and saving just their trained part."""
