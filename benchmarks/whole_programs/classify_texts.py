"""scikit-learn and SciPy: sparse TF-IDF features, a truncated SVD, and a logistic regression."""

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

TEXTS, WORDS, TOPICS = 5000, 30_000, 8


def run() -> float:
    random = np.random.default_rng(5)
    vocabulary = np.array([f"word{number}" for number in range(WORDS)], object)
    topics = random.integers(0, TOPICS, TEXTS)
    # A few words are common and most are rare. The topic decides which ones are common.
    words = (random.zipf(1.2, (TEXTS, 40)) + 3 * topics[:, None]) % WORDS
    texts = [" ".join(vocabulary[row]) for row in words]
    train, test, train_topics, test_topics = train_test_split(texts, topics, random_state=0)
    model = make_pipeline(
        TfidfVectorizer(), TruncatedSVD(100, random_state=0), LogisticRegression()
    )
    model.fit(train, train_topics)
    return float(log_loss(test_topics, model.predict_proba(test)))
