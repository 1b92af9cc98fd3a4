"""The matrices that stand between two mixers, and how each fits itself."""
