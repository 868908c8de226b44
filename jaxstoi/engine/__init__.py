"""Runs any measure on arrays and on streams of audio, on every local core and device."""
