"""The web page and its files."""

from fastapi import APIRouter

router = APIRouter()
