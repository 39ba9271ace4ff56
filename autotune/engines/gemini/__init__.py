"""Colossal-AI's Gemini."""
