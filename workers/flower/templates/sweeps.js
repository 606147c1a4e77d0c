// The server draws the sweeps, and paces this loop. When it has gone, the last figures stay.
const sweeps = document.getElementById("sweeps");
let heardAt = new Date();

function showLink(trouble) {
  const text = trouble ? `${trouble} Figures as of ${heardAt.toLocaleTimeString()}` : "Live";
  const link = document.getElementById("link");
  if (link.textContent !== text) link.textContent = text;
  document.getElementById("link-dot").className = `status-dot status-dot-${trouble ? "error" : "live"}`;
  sweeps.classList.toggle("stale", Boolean(trouble));
}

async function update() {
  // Built from its parts, since `fetch` refuses an address that has a login in it.
  const address = `${location.origin}${location.pathname}?next`;
  const reply = await fetch(address, { signal: AbortSignal.timeout(15000) });
  if (!reply.ok) {
    return reply.status === 503 ? "The broker does not answer." : `Flower answers ${reply.status}.`;
  }
  const drawn = await reply.text();
  const selection = getSelection();
  if (!selection.isCollapsed && sweeps.contains(selection.anchorNode)) {
    return "Held while text is selected.";
  }
  sweeps.innerHTML = drawn;
  heardAt = new Date();
  return "";
}

while (true) {
  const trouble = await update().catch(() => "Flower has stopped.");
  showLink(trouble);
  if (trouble) await new Promise((resolve) => setTimeout(resolve, 1000));
}
