"""Analysis of ATen traces, shared by both front ends: finds, describes and verifies the experts."""
