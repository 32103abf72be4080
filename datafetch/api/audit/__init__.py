"""Try out resumes, ranks and workers before a job, in processes of their own."""
