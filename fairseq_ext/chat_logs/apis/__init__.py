"""The forms of OpenAI's, Anthropic's and Ollama's APIs, converted for chat templates."""
