"""The routes that give vectors and scores. The ingress and batch jobs need these too."""

EMBEDDINGS_PATH, CLASSIFY_PATH, POOLING_PATH = "/v1/embeddings", "/classify", "/pooling"
SCORE_PATHS = "/score", "/v1/score"
RERANK_PATHS = "/rerank", "/v1/rerank", "/v2/rerank"
POOLING_PATHS = EMBEDDINGS_PATH, CLASSIFY_PATH, POOLING_PATH, *SCORE_PATHS, *RERANK_PATHS
