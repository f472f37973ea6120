"""Using a trained model: loading it, generating from it and scoring it."""
