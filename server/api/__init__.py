"""The routes. Each protocol has a folder with its routes, its body and its writer."""
