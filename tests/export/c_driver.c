/* For each line of numbers, a flag that starts an episode and then an observation, prints the code and the action. */
#include <stdio.h>
#include <string.h>

#include "policy.h"

int main(void) {
    static float observation[POLICY_OBSERVATION_SIZE], action[POLICY_ACTION_SIZE], state[POLICY_STATE_SIZE + 1];
    int starts;
    while (scanf("%d", &starts) == 1) {
        if (starts) memset(state, 0, sizeof state);
        for (int i = 0; i < POLICY_OBSERVATION_SIZE; ++i)
            if (scanf("%f", &observation[i]) != 1) return 100;
        printf("%d", policy_act(observation, action, POLICY_STATE_SIZE ? state : NULL));
        for (int i = 0; i < POLICY_ACTION_SIZE; ++i) printf(" %.9g", action[i]);
        printf("\n");
    }
    return policy_self_test();
}
