"""Times torch-kiln beside other engines on the CPU: python -m e2e_testing.benchmark"""
