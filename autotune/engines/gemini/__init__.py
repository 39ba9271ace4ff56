"""Holds all that is particular to Colossal-AI's Gemini."""
