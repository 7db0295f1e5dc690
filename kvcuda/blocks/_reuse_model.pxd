cimport cython
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libcpp.vector cimport vector


cdef extern from *:
    int leading_zeros "__builtin_clzll"(uint64_t value)


# A cohort is the keys that are alike in three features.
cdef enum Feature:
    FREQUENCY  # How often the key has come back.
    SIZE  # How many new blocks its last request had. 0 until that has been closed.
    LABEL  # What that request was closed with. 0 for none.

cdef enum:
    FREQUENCIES = 4
    SIZES = 8
    MAX_LABELS = 16
    BUCKETS = 130  # Buckets of ages, four to an octave.


cdef struct Cohort:
    int32_t features[3]
    double entered  # Keys that fell idle in this cohort. All counts decay.
    double returned[BUCKETS]  # Keys that came back, by their age then.
    double waiting[BUCKETS]  # Keys that reached each age without coming back.
    double hazard[BUCKETS]  # The estimated share of `waiting` that returns at each age.
    double density[BUCKETS]  # The hits to expect of a key of that age, over the time it is kept.


cdef struct Tally:  # Counts of returns.
    double observed, expected


@cython.final
cdef class ReuseModel:
    cdef vector[Cohort] cohorts  # One of SIZE 0 for each frequency, then the rest by first use.
    cdef vector[int32_t] numbers  # Where each combination of features is in `cohorts`, or -1.
    cdef int end  # No key has returned in this bucket or a later one.
    cdef double run_keys, run_squares  # Sums of ReusePolicy's run lengths, and of their squares.

    cdef int32_t cohort(self, int frequency, int size, int label) noexcept
    cdef void count_return(self, int32_t cohort, uint32_t age) noexcept
    cdef void decay(self, double factor) noexcept
    cdef void fit(self) noexcept
    cdef void fit_ages(self) noexcept
    cdef void fit_effect(self, Feature feature, bint by_frequency, bint by_age) noexcept


cdef inline int bucket_of(uint32_t age) noexcept:
    cdef uint64_t value = <uint64_t>age + 1
    cdef int octave = 63 - leading_zeros(value)
    return 4 * octave + (value << 2 >> octave & 3)
