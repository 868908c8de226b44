"""From audio to aligned items. Worker processes run this, so it imports no JAX or pandas."""
