"""OpenAI's embeddings protocol."""

from fastapi import APIRouter

router = APIRouter()
