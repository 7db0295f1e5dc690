"""Learning how often and how soon keys come back.

Most cohorts see too few requests to be judged alone. So a cohort's hazard, the chance of a return
at some age, starts as that of all keys, and each feature multiplies it by an effect. An effect is
shrunk as far as chance could explain it, so a feature that tells nothing changes nothing.
"""

cimport cython
from libc.math cimport ldexp
from libc.string cimport memcpy

# At least this share of a cohort counts as waiting at any age, or hazards would be mostly noise.
cdef double LEAST_WAITING = 0.02
cdef double MOST_HAZARD = 0.9  # So that some keys are left to judge the later ages by.


@cython.final
cdef class ReuseModel:
    def __cinit__(self):
        self.numbers.resize((MAX_LABELS + 1) * SIZES * FREQUENCIES, -1)
        for frequency in range(FREQUENCIES):
            self.cohort(frequency, 0, 0)

    cdef int32_t cohort(self, int frequency, int size, int label) noexcept:
        """The cohort's index. Until the next fit, a new cohort is judged by frequency alone."""
        cdef int32_t* number = &self.numbers[(label * SIZES + size) * FREQUENCIES + frequency]
        if number[0] < 0:
            number[0] = self.cohorts.size()
            self.cohorts.resize(number[0] + 1)
            new = &self.cohorts.back()
            new.features[<int>FREQUENCY], new.features[<int>SIZE] = frequency, size
            new.features[<int>LABEL] = label
            if size:
                memcpy(new.density, self.cohorts[frequency].density, sizeof(new.density))
        return number[0]

    cdef void count_return(self, int32_t cohort, uint32_t age) noexcept:
        self.cohorts[cohort].returned[bucket_of(age)] += 1
        self.end = max(self.end, bucket_of(age) + 1)

    cdef void decay(self, double factor) noexcept:
        self.run_keys *= factor
        self.run_squares *= factor
        for i in range(self.cohorts.size()):
            self.cohorts[i].entered *= factor
            for age in range(self.end):
                self.cohorts[i].returned[age] *= factor

    cdef void fit(self) noexcept:
        """Estimate every cohort's hazards and densities.

        Labels are fitted last, so that they explain only what the cache cannot see by itself.
        """
        self.fit_ages()
        self.fit_effect(FREQUENCY, False, True)
        for feature in SIZE, LABEL:
            self.fit_effect(feature, False, False)
            self.fit_effect(feature, False, True)
            self.fit_effect(feature, True, False)
        for i in range(self.cohorts.size()):
            find_densities(&self.cohorts[i], self.end)

    @cython.cdivision(True)
    cdef void fit_ages(self) noexcept:
        """Give every cohort the hazard of all keys, with returns averaged over three buckets."""
        cdef vector[double] returned = vector[double](self.end + 2), waiting = returned
        cdef double left, least, nearby
        cdef int age
        for i in range(self.cohorts.size()):
            cohort = &self.cohorts[i]
            left, least = cohort.entered, LEAST_WAITING * cohort.entered
            for age in range(self.end):
                cohort.waiting[age] = max(left, cohort.returned[age], least)
                left -= cohort.returned[age]
                returned[age + 1] += cohort.returned[age]
                waiting[age] += cohort.waiting[age]
        for age in range(self.end):
            nearby = (returned[age] + returned[age + 1] + returned[age + 2]) / 3
            for i in range(self.cohorts.size()):
                self.cohorts[i].hazard[age] = nearby / (waiting[age] + 1)

    @cython.cdivision(True)
    cdef void fit_effect(self, Feature feature, bint by_frequency, bint by_age) noexcept:
        """Scale the hazards by how each value of a feature differs from the others.

        Values are compared within a *stratum*: one frequency, one octave of ages, or else all keys.
        """
        cdef int age, values = MAX_LABELS + 1, strata = max(<int>FREQUENCIES, self.end // 4 + 1)
        cdef vector[Tally] tallies = vector[Tally](strata * values)
        for i in range(self.cohorts.size()):
            cohort = &self.cohorts[i]
            row = &tallies[cohort.features[<int>feature]]
            row += by_frequency * cohort.features[<int>FREQUENCY] * values
            for age in range(self.end):
                tally = row + by_age * (age // 4) * values
                tally.observed += cohort.returned[age]
                tally.expected += cohort.waiting[age] * cohort.hazard[age]
        # The keys of one request come back together, so a run of them is a single sample.
        cdef double run = max(self.run_squares / max(self.run_keys, 1.0), 1.0)
        for stratum in range(strata):
            rescale(&tallies[stratum * values], values, run)
        cdef double prior = prior_strength(tallies)
        if not prior:
            return
        cdef vector[double] effects
        for each in tallies:
            effects.push_back((each.observed + prior) / (each.expected + prior))
        for i in range(self.cohorts.size()):
            cohort = &self.cohorts[i]
            effect = &effects[cohort.features[<int>feature]]
            effect += by_frequency * cohort.features[<int>FREQUENCY] * values
            for age in range(self.end):
                cohort.hazard[age] *= effect[by_age * (age // 4) * values]


@cython.cdivision(True)
cdef void rescale(Tally* stratum, int count, double run) noexcept:
    """Count in runs instead of keys, and scale `expected` to the stratum's observed total."""
    cdef double observed = 0, expected = 0
    for i in range(count):
        observed += stratum[i].observed
        expected += stratum[i].expected
    for i in range(count):
        stratum[i].observed /= run
        stratum[i].expected *= observed / expected / run if expected > 0 else 0


@cython.cdivision(True)
cdef double prior_strength(vector[Tally]& tallies) noexcept:
    """The number of returns at which an effect gets half its weight, or 0 for no effect.

    This is empirical Bayes. By chance alone, a count's variance is its expected value. What the
    tallies show beyond that is the variance of the true effects, whose inverse is the strength.
    """
    cdef double excess = 0, scale = 0, weight
    for tally in tallies:
        weight = 1 / (1 + tally.expected)
        excess += weight * ((tally.observed - tally.expected) ** 2 - tally.expected)
        scale += weight * tally.expected**2
    return max(scale / excess, 1.0) if excess > 0 else 0


@cython.cdivision(True)
cdef void find_densities(Cohort* cohort, int end) noexcept:
    """For each age: hits over time kept, if a key is kept until the age that is best for it."""
    cdef double hits[BUCKETS]
    cdef double time[BUCKETS]
    cdef int until[BUCKETS]  # From each age, a key is best kept up to this one.
    cdef double hazard, left = 1
    cdef int age, later
    for age in range(end):
        hazard = min(cohort.hazard[age], MOST_HAZARD)
        hits[age], time[age] = left * hazard, ldexp(left * (1 - hazard / 2), age // 4 - 2)
        left -= hits[age]
    for age in reversed(range(end)):
        later = age + 1
        while later < end and cohort.density[later] * time[age] > hits[age]:
            hits[age] += hits[later]
            time[age] += time[later]
            later = until[later]
        until[age], cohort.density[age] = later, hits[age] / time[age]
