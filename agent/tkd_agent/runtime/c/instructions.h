#ifndef TKD_INSTRUCTIONS_H
#define TKD_INSTRUCTIONS_H

/* Returns the first of `wanted`, such as ",avx2,fma,", that this processor lacks, or NULL. */
const char *missing_instruction(const char *wanted);

#endif
