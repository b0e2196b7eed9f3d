// How figures are written.

export const whole = (number) => Math.round(number).toLocaleString("en");
export const tokens = (count) => `${whole(count)} ${count === 1 ? "token" : "tokens"}`;
export const speed = (rate) => `${rate < 20 ? rate.toFixed(1) : whole(rate)} tokens/s`;
