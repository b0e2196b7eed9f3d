"""Forerun: local LLM inference, with speculation that changes no token."""
