"""The torch modules that policies are made of."""
