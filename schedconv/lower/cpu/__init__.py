"""The passes that only a CPU needs: threads become loops, blocks tasks, and one loop of each nest the SIMD lanes."""
