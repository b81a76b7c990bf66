"""`splitserve bench`: the same requests to several OpenAI-compatible servers, in turns."""
