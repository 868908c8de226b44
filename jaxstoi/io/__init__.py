"""Files and their formats: audio, containers, manifests, tables, figures and weights."""
