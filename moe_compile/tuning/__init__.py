"""Tools for choosing a capacity: expert load statistics, and a sweep of capacity factors and priorities."""
