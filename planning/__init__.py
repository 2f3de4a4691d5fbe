"""From a cohort to its fingerprint, plan and folds."""
